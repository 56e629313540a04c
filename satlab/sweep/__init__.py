"""From a command line or a sweep file to rounds of jobs."""
