"""The formats that the right side of a product can be packed in. `matmul.py` lists them."""
