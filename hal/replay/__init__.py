"""Running a call beside the reference, and keeping one that disagrees in a file that any machine can rerun.

`excerpt` cuts a call down to the pages that it uses, `comparison` runs the reference on that, `verdict` decides whether
the two results are both right answers, and `archive` is the file.
"""
