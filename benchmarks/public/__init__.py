"""Other people's models, from their own libraries and unedited."""
