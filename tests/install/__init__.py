"""Installing the package as its users do. Each test compiles it, so they run only when named."""
