from bf16lower._launcher.main import main

main()
