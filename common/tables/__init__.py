"""Tabular data: reading files, agreeing on a schema across sites, and encoding rows as features.

A file passes through the modules in this order:

1. `reading` picks a reader by the file's suffix: `csv_reader`, `excel_reader`, `json_reader` or
   Parquet.
2. `header` finds the header row, and `cleanup` drops empty rows and names the columns.
3. `cell_parsing` turns each column into numbers and words, as `cell_syntax` defines them. The
   result is a `table.Table`. `column_settings` gives single columns other rules, and `dates` splits
   dates into their parts.
4. `site_summary` summarizes one site's columns, and `schema_agreement` combines the summaries of
   all sites into a `schema.Schema`.
5. `feature_encoding` turns rows into the model's inputs, and `sites` assigns the rows to sites.
"""
