"""What generated modules import. Nothing here depends on the rest of the package."""
