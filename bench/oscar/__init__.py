"""A stock django-oscar shop, and shoppers who browse and buy in it. `python -m bench.oscar` runs it alone."""
