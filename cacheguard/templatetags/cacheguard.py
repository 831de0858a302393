from django import template

from cacheguard.computed.fragments.tag import parse

register = template.Library()
register.tag("computed", parse)
