fn main() -> std::process::ExitCode {
    kernspan::cli::main()
}
