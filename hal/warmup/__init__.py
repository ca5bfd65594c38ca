"""Compiling all that a model can reach before it is served, and noticing what compiles later.

`spaces` describes the calls that a model can make, `search` finds those that differ in what they compile to, and a
plugin's hook compiles that. `watch` hears of every later compilation, and `causes` puts it into words.
"""
