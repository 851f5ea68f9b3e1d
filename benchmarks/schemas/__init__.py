"""Whether structured output ends, and fits, over varied schemas."""
