"""The privacy statement, which tells a site and the report what a run sends and protects."""
