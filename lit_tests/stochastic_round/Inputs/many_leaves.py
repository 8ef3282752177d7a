"""Print a function that takes a small step in each of so many bf16 arguments."""

import sys

TYPE, numbers = "tensor<8xbf16>", range(int(sys.argv[1]))
types = ", ".join(TYPE for _ in numbers)
print(f"func.func @main({', '.join(f'%w{n}: {TYPE}' for n in numbers)}) -> ({types}) {{")
print(f"  %step = stablehlo.constant dense<1.0e-3> : {TYPE}")
for n in numbers:
    print(f"  %new{n} = stablehlo.subtract %w{n}, %step : {TYPE}")
print(f"  return {', '.join(f'%new{n}' for n in numbers)} : {types}\n}}")
