"""Reading and writing pictures, clips and text as viewers and editors show them."""
