"""A reader for each kind of file. `layouts.py` chooses among them."""
