from tmax_gym.cli.app import main

main()
