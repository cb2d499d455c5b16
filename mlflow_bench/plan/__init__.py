"""Parameters and suite files in; validated cases, variants and rounds out."""
