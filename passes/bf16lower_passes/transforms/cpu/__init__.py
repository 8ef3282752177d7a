"""The passes that put ops into the forms that a CPU runs well."""
