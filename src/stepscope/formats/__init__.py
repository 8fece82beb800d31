"""One module per producer. Vendor knowledge ends here."""
