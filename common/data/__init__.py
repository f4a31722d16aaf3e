"""Reading built-in data sets, image folders and users' data, and dividing them among clients."""
