from vllm_spyre_tests._cli.main import main

raise SystemExit(main())
