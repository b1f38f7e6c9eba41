"""Tables as spreadsheets and programs save them. Nothing here opens an image."""
