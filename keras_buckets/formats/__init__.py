"""What indexing and loading must agree on about image formats: kinds, sizes, pages and orientation."""
