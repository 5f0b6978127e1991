from mlxglm.cli import main

main()
