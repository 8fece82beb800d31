"""Tables in CSV files and workbooks, read by their header however a spreadsheet saved them."""
