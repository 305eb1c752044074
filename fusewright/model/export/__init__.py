"""The exported folder: `folder` writes it, and it holds copies of the other modules here."""
