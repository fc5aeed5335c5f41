"""The veildex server. Programs use it through `veildex.open` and `veildex serve`."""
