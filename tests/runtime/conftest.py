from mock_devices import driver, mac  # noqa: F401
