# The only workflow that pull requests start. It has no secrets, and gives them GitHub's machines.
name: Check

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "23 3 * * 0"

permissions: {}

concurrency:
  group: check-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    # The weekly run needs about 50 GB of disk, which is more than a standard runner promises.
    runs-on: ${{ github.event_name == 'schedule' && vars.FULL_CHECK_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        flag: ${{ fromJSON(github.event_name == 'schedule' && '["--full"]' || '["", "--slow"]') }}
    permissions: {contents: read}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with: {persist-credentials: false, fetch-depth: 0} # tests compare with the release
      - run: docker build --tag checker - <.github/check.Dockerfile
      # The tests start an engine of their own. It needs the privileges, and a volume for its data.
      - run: >-
          docker run --rm --init --privileged --cgroupns=host --volume /root --volume "$PWD:/checkout"
          checker ./run check ${FLAG:+"$FLAG"}
        env:
          FLAG: ${{ matrix.flag }}

  images:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions: {contents: read}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with: {persist-credentials: false, fetch-depth: 0}
      - run: ./run review --since "origin/$GITHUB_BASE_REF" --small --summary "$GITHUB_STEP_SUMMARY"
