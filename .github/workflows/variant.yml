# Builds one variant, certifies it on the hardware that it needs, and publishes it.
name: Variant

on:
  workflow_call:
    inputs: # a row of `invoke matrix`
      image: {type: string, required: true}
      name: {type: string, required: true}
      folder: {type: string, required: true}
      builder: {type: string, required: true}
      tester: {type: string, required: true}
      launcher: {type: string, required: true}
      nodes: {type: string, required: true}

permissions: {}

env:
  TORCHKILN_REGISTRY: ${{ vars.TORCHKILN_REGISTRY }}

jobs:
  stage:
    runs-on: ${{ inputs.builder }}
    timeout-minutes: 360
    environment: staging
    permissions: {contents: read}
    env:
      IMAGE: ${{ inputs.image }}
    outputs:
      candidate: ${{ steps.candidate.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with: {persist-credentials: false}
      - uses: sigstore/cosign-installer@faadad0cce49287aee09b3a48701e75088a2c6ad # v4.0.0
        with: {cosign-release: v3.0.4}
      - uses: docker/login-action@c94ce9fb468520275223c153574b00df6fe4bcc9 # v3.7.0
        with:
          registry: ${{ vars.REGISTRY_HOST }}
          username: ${{ vars.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: ./run build stage --image "$IMAGE" --locked
      - if: failure()
        run: ./run report --image "$IMAGE" --summary "$GITHUB_STEP_SUMMARY"
      - id: candidate
        uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: candidate-${{ inputs.name }}
          path: ${{ inputs.folder }}/candidate.txt
          if-no-files-found: ignore # there is none if these inputs are already published
          overwrite: true

  certify:
    needs: stage
    if: needs.stage.outputs.candidate != ''
    runs-on: ${{ inputs.tester }}
    timeout-minutes: 180
    environment: certifying
    permissions: {contents: read}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with: {persist-credentials: false}
      - uses: sigstore/cosign-installer@faadad0cce49287aee09b3a48701e75088a2c6ad # v4.0.0
        with: {cosign-release: v3.0.4}
      - uses: docker/login-action@c94ce9fb468520275223c153574b00df6fe4bcc9 # v3.7.0
        with:
          registry: ${{ vars.REGISTRY_HOST }}
          username: ${{ vars.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: candidate-${{ inputs.name }}
      - run: ./run test --ref "$(cat candidate.txt)" --on "$LAUNCHER" --nodes "$NODES" --out results
        env:
          LAUNCHER: ${{ inputs.launcher }}
          NODES: ${{ inputs.nodes }}
      - if: ${{ !cancelled() }}
        run: ./run report --results results --summary "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: results-${{ inputs.name }}
          path: results
          overwrite: true

  # The only job with the signing key. It runs nothing from the image.
  publish:
    needs: certify
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: release
    permissions: {contents: read, id-token: write} # the token is for `signing_key: keyless`
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with: {persist-credentials: false, fetch-depth: 0} # history ranks the releases
      - uses: sigstore/cosign-installer@faadad0cce49287aee09b3a48701e75088a2c6ad # v4.0.0
        with: {cosign-release: v3.0.4}
      - uses: docker/login-action@c94ce9fb468520275223c153574b00df6fe4bcc9 # v3.7.0
        with:
          registry: ${{ vars.REGISTRY_HOST }}
          username: ${{ vars.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: results-${{ inputs.name }}
          path: results
      - run: ./run push --results results
        env:
          TORCHKILN_SIGNING_KEY: ${{ secrets.COSIGN_KEY && 'env://COSIGN_KEY' || '' }}
          COSIGN_KEY: ${{ secrets.COSIGN_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
