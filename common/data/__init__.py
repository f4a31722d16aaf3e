"""Reading built-in data sets, image folders and users' own data, and splitting them into shards."""
