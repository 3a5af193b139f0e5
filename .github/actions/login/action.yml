# Every job logs in through this. For a cloud's OIDC, replace its steps with that cloud's actions.
name: Log in to the registry
description: With Docker if the runner has it, and else by the file that Docker would write.

inputs:
  registry: {description: Its host, required: true}
  username: {description: Empty on GHCR, required: true}
  password: {description: "Empty on GHCR, where the job's own token is taken", required: true}

runs:
  using: composite
  steps:
    - id: file
      shell: python3 {0}
      env:
        REGISTRY: ${{ inputs.registry }}
        LOGIN: ${{ inputs.username || github.actor }}:${{ inputs.password || inputs.registry == 'ghcr.io' && github.token || '' }}
      run: |
        import base64, json, os, pathlib, shutil

        if not shutil.which("docker"):  # A cluster's login node has none.
            folder = pathlib.Path(os.environ["RUNNER_TEMP"], "docker")  # The runner empties it.
            folder.mkdir(0o700, exist_ok=True)
            login = {"auth": base64.b64encode(os.environ["LOGIN"].encode()).decode()}
            (folder / "config.json").write_text(json.dumps({"auths": {os.environ["REGISTRY"]: login}}))
            for file, line in ("GITHUB_ENV", f"DOCKER_CONFIG={folder}"), ("GITHUB_OUTPUT", "written=yes"):
                with open(os.environ[file], "a") as lines:
                    print(line, file=lines)
    - if: steps.file.outputs.written != 'yes'
      uses: docker/login-action@c94ce9fb468520275223c153574b00df6fe4bcc9 # v3.7.0
      with:
        registry: ${{ inputs.registry }}
        username: ${{ inputs.username || github.actor }}
        password: ${{ inputs.password || inputs.registry == 'ghcr.io' && github.token || '' }}
