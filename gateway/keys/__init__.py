"""Who is calling: API keys, what each may do, and what each has used."""
