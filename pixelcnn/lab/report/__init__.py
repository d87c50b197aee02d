"""`pixelcnn report`. `analysis` does the sums; `text` and `page` show them."""
