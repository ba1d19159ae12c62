# preloaded: timm.models
"""Two forked children each import a library, and then the script does."""

import os

import timm

numbers = []
for _ in range(2):
    reader, writer = os.pipe()
    if os.fork() == 0:
        import timm.models

        os.write(writer, repr(timm.models.generator.random()).encode())
        os._exit(0)
    os.wait()
    numbers.append(os.read(reader, 99))

import timm.models

print("SEEN the children drew the same:", numbers[0] == numbers[1])
