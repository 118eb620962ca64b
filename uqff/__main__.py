from uqff.cli import main

main()
