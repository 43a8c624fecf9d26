"""Back ends carry out plans. They own bytes, padding and executables."""
