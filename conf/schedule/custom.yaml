# Your own function of the step; docs/extending.md. Any further key is a keyword argument of it.
name: custom
target: null # file.py:function or package.module:function
