from ctrlplane._cli.main import main

main()
