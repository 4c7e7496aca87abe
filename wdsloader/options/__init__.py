"""The loader's options, from the user's keywords to what each part needs.

options       declares them, as one typed value
value_checks  checks each by itself
conflicts     checks them against each other
for_plan      those that decide the plan
for_runtime   those that decide what a sample looks like, and the threads and memory
"""
