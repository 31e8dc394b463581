"""Other servers doing our work. They run in their own environment, and import none of ours."""
