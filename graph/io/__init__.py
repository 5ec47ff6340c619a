"""Reading and writing models: .ms files of both schemas, and the JSON dump."""
