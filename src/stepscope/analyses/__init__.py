"""One module per question: tables in, an answer out. Nothing here prints or plots."""
