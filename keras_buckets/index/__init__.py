"""Files and labels to one pandas table. Nothing here decodes pixels."""
