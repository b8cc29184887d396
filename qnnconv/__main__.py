from qnnconv.cli import main

main()
