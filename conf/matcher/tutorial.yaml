defaults:
  - ssd

threshold: 0.4
# The tutorial's coder cannot move a box out of its cell, so a neighbouring cell could not reach the object.
# The published loss counts no such positives either. See docs/recipes.md.
second_choice: false
