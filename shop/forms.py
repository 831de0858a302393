# Django's ModelForm is generic only to the type checker; it can't be subscripted at run time.
# mypy: disable-error-code="type-arg"

from django import forms

from shop.models import Review


class BuyForm(forms.Form):
    shown_price = forms.DecimalField()
    token = forms.UUIDField()


class ReviewForm(forms.ModelForm):
    token = forms.UUIDField()

    class Meta:
        model = Review
        fields = ["rating", "text"]
