"""May this value be rounded to this format?"""
