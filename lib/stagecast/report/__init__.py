"""Pages, tables and terminal text. Nothing is measured or judged here."""
