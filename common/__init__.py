"""Code that both the server and the clients use. Nothing here opens a connection between them."""
