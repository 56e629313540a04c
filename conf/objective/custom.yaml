# Your own loss; docs/extending.md. Any further key is a keyword argument of its class.
name: custom
target: null # file.py:Class or package.module:Class
