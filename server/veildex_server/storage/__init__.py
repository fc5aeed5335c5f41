"""What is stored and how: immutable segments of rows in files, and the LMDB catalog that names them."""
