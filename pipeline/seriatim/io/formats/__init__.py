"""The readers of text files and workbooks, which `tables.py` turns into parts."""
