from django import template

from cacheguard.computed.fragments import parse

register = template.Library()
register.tag("computed", parse)
