from modeltranslation.translator import translator

from tests.reads.packages.models import Page

translator.register(Page, fields=["title"])
